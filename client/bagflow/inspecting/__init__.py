"""What a client tells about bags and meshes: the public records, explanations and the HTML report."""
