"""`qcompile.generate`: transformers prepares the call, and each decode step is replayed from CUDA graphs."""
