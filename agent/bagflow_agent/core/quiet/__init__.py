"""What lets a bag cost nothing while it is finished, blocked or waiting for its turn."""
