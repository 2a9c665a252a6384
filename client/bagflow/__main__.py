from bagflow.cli import main

main()
