from cukiln._drop_in.main import main

main()
