"""An HTTP client for the API of `mlvcd serve`."""

import io
import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import parse_qs, urlencode, urlsplit


class WebClient:
    def __init__(self, url):
        self.url = urlsplit(url)
        (self.token,) = parse_qs(self.url.query)["token"]

    def send_request(self, path, method="GET", headers=None, **parameters):
        """Removes trailing underscores from the names in `parameters`, so that `from_` is sent as `from`."""
        query = urlencode({"token": self.token, **{k.rstrip("_"): v for k, v in parameters.items()}})
        with closing(HTTPConnection(self.url.hostname, self.url.port, timeout=60)) as connection:
            connection.request(method, f"{path}?{query}", headers=headers or {})
            with connection.getresponse() as response:
                response.body = response.read()
                return response

    def call_api(self, name, method="GET", **parameters):
        response = self.send_request(f"/api/{name}", method, **parameters)
        assert response.status == 200, response.body
        return json.loads(response.body) if "json" in response.headers["Content-Type"] else response.body

    def read_frame_parts(self, **parameters):
        stream, parts = io.BytesIO(self.call_api("frames", **parameters)), []
        while line := stream.readline():
            fields = json.loads(line)
            parts.append({**fields, "jpeg": stream.read(fields["bytes"])})
        return parts
