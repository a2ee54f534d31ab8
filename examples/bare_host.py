"""python bare_host.py MODEL PORT: a host with only torch. POST the arguments of `recommend` as a JSON object."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch

module = torch.jit.load(sys.argv[1], map_location="cuda" if torch.cuda.is_available() else "cpu")


class Handler(BaseHTTPRequestHandler):
    """Answers each POST with the model's `recommend`."""

    def do_POST(self) -> None:
        try:
            arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with torch.no_grad(), torch.jit.optimized_execution(False):
                ids, scores, *fields = module.recommend(**arguments)
            status, answer = 200, dict(zip(["ids", "scores", "fields"], [ids, scores.tolist(), *fields]))
        except (torch.jit.Error, RuntimeError, TypeError, ValueError) as error:
            status, answer = 400, {"message": str(error).strip()}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
