"""Shows an agent to Prometheus and to an MQTT broker. Both only read, from threads of their own."""
