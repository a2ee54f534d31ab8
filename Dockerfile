FROM python:3.11-slim

# Triton compiles its launchers when a model loads, and without a C compiler a GPU runs the much slower back end.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=postgres
COPY . /source
RUN pip install --no-cache-dir "/source[$EXTRAS]" && rm -rf /source

# Compiled kernels are cached under the home folder, so /tmp is all that must be writable.
RUN useradd --uid 10001 --home-dir /tmp --no-create-home silvergrace
USER 10001
WORKDIR /tmp

EXPOSE 8080 8081 8082
ENTRYPOINT ["silvergrace"]
CMD ["serve", "/store", "--host", "0.0.0.0"]
