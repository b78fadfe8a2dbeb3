"""What is about no model. Nothing is imported here, since `deploy` must run without torch."""
