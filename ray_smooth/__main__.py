from ray_smooth.cli import main

main()
