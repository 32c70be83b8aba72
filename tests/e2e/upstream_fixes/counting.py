"""`python counting.py serve ...` is `vllm serve`, which logs a line for each request that it processes."""

from vllm.entrypoints.cli.main import main
from vllm.v1.engine.input_processor import InputProcessor

process_inputs = InputProcessor.process_inputs


def counted(*args, **kwargs):
    print("PROCESSED", flush=True)
    return process_inputs(*args, **kwargs)


if __name__ == "__main__":
    InputProcessor.process_inputs = counted
    main()
