"""An agent's cores, memory, GPUs and named resources, and which waiting task gets them next."""
