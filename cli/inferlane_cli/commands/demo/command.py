"""The entry point of `inferlane demo`, which has no flags."""


def demo() -> None:
    """Run everything at once, on the bundled digit model."""
    from inferlane_cli.commands.demo.running import run_demo

    run_demo()
