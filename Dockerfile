# One image for the server, the workers and `cukiln token`.
FROM python:3.12-slim

# Without libseccomp a job's system calls are not filtered.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libseccomp2 \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir "/src[all]" \
    && useradd --uid 10001 --user-group --create-home cukiln

USER 10001:10001
WORKDIR /home/cukiln
EXPOSE 8470
CMD ["cukiln", "--help"]
