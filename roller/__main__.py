from roller.cli import main

main()
