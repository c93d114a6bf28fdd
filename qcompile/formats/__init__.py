"""What a packed weight is: its format, its checked parts, and the reference way back to floats."""
