"""What sequences keep on the device between steps, and who holds which part of it."""
