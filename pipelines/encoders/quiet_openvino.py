"""OpenVINO, imported so that it reports nothing.

`import openvino` imports its converter, which at once posts a usage event unless a consent file in
the user's home says no. The converter takes a silent stub when `openvino_telemetry` can't be
imported, so that package is hidden for the length of the import.
"""

import sys

_telemetry = sys.modules.get("openvino_telemetry")
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
try:
    import openvino
finally:
    del sys.modules["openvino_telemetry"]
    if _telemetry:
        sys.modules["openvino_telemetry"] = _telemetry

__all__ = ["openvino"]
