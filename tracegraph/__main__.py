from tracegraph.cli.main import main

main()
