"""A function that loads a model once, and stays warm for many calls.

fairq worker --function 'sentiment=python3 examples/warm_function.py'
fairq run --function sentiment --input '"a good and happy day"'
"""

import json
import sys


def load_model() -> dict[str, int]:
    """Stands for whatever is slow to load. The process already has its task's cards."""
    print("loading the model", file=sys.stderr)
    return {"good": 1, "happy": 2, "bad": -1, "awful": -2}


def score(model: dict[str, int], text: object) -> int:
    if not isinstance(text, str):
        raise TypeError(f"the input must be a string, not {json.dumps(text)}")
    return sum(model.get(word, 0) for word in text.lower().split())


def main() -> None:
    model = load_model()
    for line in sys.stdin:
        call = json.loads(line)
        try:
            answer = {"id": call["id"], "result": score(model, call["input"])}
        except TypeError as error:
            answer = {"id": call["id"], "error": str(error)}
        sys.stdout.write(json.dumps(answer) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
