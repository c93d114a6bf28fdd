"""Opening quantized and float checkpoints, and saving quantized models."""
