from layoutopt.cli.main import console

console()
