from probgen.cli.commands import main

main(prog_name="probgen")
