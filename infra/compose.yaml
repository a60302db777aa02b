# Prefect, Postgres, MLflow, an S3 store and a worker. See docs/service.md.
name: edgeproof

# One image for the servers and the worker, so that their versions agree.
x-edgeproof: &edgeproof
  build:
    context: ..
    dockerfile: infra/Dockerfile
  init: true
  restart: unless-stopped

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: edgeproof
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set S3_SECRET in infra/.env}

x-s3: &s3
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_REQUEST_CHECKSUM_CALCULATION: when_required
  AWS_RESPONSE_CHECKSUM_VALIDATION: when_required

x-health: &health
  interval: 5s
  start_period: 3m

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: edgeproof
      POSTGRES_PASSWORD: &postgres-password ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in infra/.env}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, edgeproof]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway asks for credentials, so only it leaves the container.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *s3-keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  buckets:
    <<: *edgeproof
    restart: "no"
    command: [python, /create_buckets.py, models, mlflow]
    environment: *s3
    volumes: ["./create_buckets.py:/create_buckets.py:ro"]
    depends_on: [s3]

  prefect:
    <<: *edgeproof
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      PGPASSWORD: *postgres-password
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://edgeproof@postgres:5432/prefect
      PREFECT_SERVER_API_AUTH_STRING: &prefect-login edgeproof:${PREFECT_PASSWORD:?set PREFECT_PASSWORD in infra/.env}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/prefect-ui
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]

  mlflow:
    <<: *edgeproof
    command: [mlflow, server, --host, 0.0.0.0, --port, "5000", --workers, "2"]
    environment:
      <<: *s3
      PGPASSWORD: *postgres-password
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://edgeproof@postgres:5432/mlflow
      MLFLOW_ARTIFACTS_DESTINATION: s3://mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,127.0.0.1:*,localhost:*
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:${MLFLOW_PORT:-5000}:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      buckets: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]

  worker:
    <<: *edgeproof
    command: [prefect, worker, start, --pool, edgeproof, --type, process]
    environment:
      <<: *s3
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: *prefect-login
      MLFLOW_TRACKING_URI: http://mlflow:5000
      EDGEPROOF_MLFLOW_UI: http://127.0.0.1:${MLFLOW_PORT:-5000}
      HF_TOKEN:
    volumes:
      - workspace:/workspace
      - ${PIPELINES:-../configs}:/pipelines:ro
    stop_grace_period: 1m
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_healthy}

volumes:
  postgres:
  s3:
  workspace:
