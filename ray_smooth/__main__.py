from ray_smooth.cli.main import main

main()
