from eigenslide.cli.main import main

main()
