from cmr.cli.main import main

main()
