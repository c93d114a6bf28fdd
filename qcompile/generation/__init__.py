"""`qcompile.generate`: transformers prepares the call, and each decode step replays as one CUDA graph."""
