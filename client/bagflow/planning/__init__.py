"""From a user's command, values and options to a bag's spec and tasks. Nothing here talks to a mesh."""
