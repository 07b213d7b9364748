"""Images and videos: dividing them among the ranks, encoding them, and sending their features to the tokens."""
