"""Copy from the onnx package the schemas of the operators that have converters.

    python scripts/tabulate_schemas.py

Run it after adding a converter or an opset. `tuner/network/onnx/schemas.py` describes the rows.
"""

import json
from pathlib import Path

from tuner.network.onnx import operators, schemas  # noqa: F401 (for the converters)

TABLE = Path(__file__).parents[1] / "tuner/network/onnx/schemas.json"


def main() -> None:
    entries = []
    for name, versions in schemas.tabulated().items():
        rows = ",\n".join(f'  "{opset}": {json.dumps(row)}' for opset, row in versions.items())
        entries.append(f'"{name}": {{\n{rows}}}')
    TABLE.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
