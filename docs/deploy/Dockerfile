# An example that the project's tests do not run. From the root of a clone:
#
#   docker build -f docs/deploy/Dockerfile -t toolcrib .
#
# Add what your upstreams need: Node for `npx` commands, your modules of Python tools, and their libraries.

FROM python:3.11-slim

COPY pyproject.toml README.md /src/
COPY console /src/console
COPY tooling /src/tooling
COPY templates /src/templates
COPY static /src/static
RUN pip install --no-cache-dir '/src[postgres]' && rm -r /src \
    && useradd --system --create-home --home-dir /var/lib/toolcrib toolcrib

USER toolcrib
ENV TOOLCRIB_HOME=/var/lib/toolcrib PYTHONUNBUFFERED=1
VOLUME /var/lib/toolcrib
EXPOSE 8000
ENTRYPOINT ["toolcrib"]
CMD ["serve", "--host", "0.0.0.0"]
