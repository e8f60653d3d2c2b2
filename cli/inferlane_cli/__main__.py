from inferlane_cli.main import main

main()
