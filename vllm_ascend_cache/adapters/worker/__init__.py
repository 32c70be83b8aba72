"""What the workers and model runners of several release lines share."""
