"""An OTLP receiver for both transports, built on OpenTelemetry's own service and messages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.received, self.endpoints = [], {}

    def Export(self, request, context):
        self.received += request.resource_spans
        return messages.ExportTraceServiceResponse()

    def spans(self, **wanted):
        found = [span for each in self.received for scope in each.scope_spans for span in scope.spans]
        return [span for span in found if all(getattr(span, key) == value for key, value in wanted.items())]


@contextmanager
def collecting():
    collector = Collector()

    class OverHttp(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                collector.Export(messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    over_http, over_grpc = ThreadingHTTPServer(("127.0.0.1", 0), OverHttp), grpc.server(ThreadPoolExecutor(2))
    service.add_TraceServiceServicer_to_server(collector, over_grpc)
    ports = {"http/protobuf": over_http.server_port, "grpc": over_grpc.add_insecure_port("127.0.0.1:0")}
    collector.endpoints = {protocol: f"http://127.0.0.1:{port}" for protocol, port in ports.items()}
    threading.Thread(target=over_http.serve_forever, daemon=True).start()
    over_grpc.start()
    try:
        yield collector
    finally:
        over_http.shutdown()
        over_http.server_close()
        over_grpc.stop(None)
