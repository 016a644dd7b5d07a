from gpudata_cli.main import main

main(prog_name="gpudata")
