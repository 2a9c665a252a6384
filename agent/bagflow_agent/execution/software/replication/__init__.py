"""Builds replicas of the environments that this agent does not see, from a cache of their packages."""
