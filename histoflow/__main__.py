from histoflow.cli import main

main()
