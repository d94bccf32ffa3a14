"""What is known of a GPU kernel's integers, and the passes that make them cheaper."""
