# Build from the repository's root: docker build -f deploy/Dockerfile -t a4d .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY runtime/a4d runtime/a4d
COPY calibrate calibrate
COPY export export
COPY eval eval
RUN python -m venv /opt/a4d
RUN /opt/a4d/bin/pip install --quiet --no-cache-dir --disable-pip-version-check -c constraints.txt ".[serve,pdf]"

FROM ${BASE}
COPY --from=build /opt/a4d /opt/a4d
ENV A4D_HOST=0.0.0.0 A4D_PORT=8224 PYTHONDONTWRITEBYTECODE=1
USER 65532:65532
EXPOSE 8224
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s \
    CMD ["/opt/a4d/bin/python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['A4D_PORT'])); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["/opt/a4d/bin/a4d"]
CMD ["serve"]
