from onnxcheck.cli import main

main()
