"""What a model gains on this machine, for `qcompile bench` and the benchmarks."""
