"""Starts the `qcompile` command. It stands outside the package, so that Ctrl-C is quiet while torch is imported too."""


def main() -> int:
    try:
        from qcompile.cli import main as command

        return command.main()
    except KeyboardInterrupt:
        return 130
