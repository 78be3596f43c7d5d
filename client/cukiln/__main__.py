from cukiln._cli.main import main

main()
