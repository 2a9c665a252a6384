"""An agent's cores, memory and GPUs, and which waiting task gets them next."""
