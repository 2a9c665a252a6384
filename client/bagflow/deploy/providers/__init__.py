"""The systems that have machines, and what installs and starts an agent on one."""
