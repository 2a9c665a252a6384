"""What submitting, waiting and retrying do for a bag that is a step of a pipeline."""
