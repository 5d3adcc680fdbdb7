# Ray, MLflow on PostgreSQL, and an S3 server, on one machine. docs/deployment.md has the steps.
name: eigenslide

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${S3_KEY_ID:?}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?}

x-s3: &s3
  <<: *keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-client: &client
  <<: *s3
  MLFLOW_TRACKING_URI: http://mlflow:5000
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}

x-image: &image
  image: eigenslide:0.1.0-cpu
  pull_policy: never
  init: true

x-node: &node
  <<: *image
  shm_size: 2gb
  volumes:
    - ${STUDY_FOLDER:?}:/home/eigenslide/study:ro
    - workspace:/home/eigenslide/eigenslide-workspace

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, mlflow]
      interval: 2s
      retries: 30

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -s3 -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0
    environment: *keys
    volumes: [s3:/data]

  bucket:
    <<: *image
    # One service builds the image for all, since builds of one tag collide.
    build: {context: .., dockerfile: infra/Dockerfile, target: cpu}
    command:
      - python
      - -c
      - |
        import boto3, botocore.config
        s3 = boto3.client("s3", config=botocore.config.Config(retries={"max_attempts": 10}))
        if "lab" not in [bucket["Name"] for bucket in s3.list_buckets().get("Buckets", [])]:
            s3.create_bucket(Bucket="lab")
    environment: *s3
    depends_on: [s3]

  mlflow:
    <<: *image
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 1
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
      --backend-store-uri postgresql+psycopg2://mlflow@postgres/mlflow
      --artifacts-destination s3://lab/artifacts
    environment:
      <<: *s3
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:5000/health"]
      interval: 2s
      retries: 60

  ray-head:
    <<: *node
    command: ray start --head --port 6379 --num-cpus 0 --block
    environment:
      <<: *client
      RAY_ADDRESS: auto
    depends_on:
      mlflow: {condition: service_healthy}

  ray-worker:
    <<: *node
    command: ray start --address ray-head:6379 --block
    environment: *client
    depends_on: [ray-head]

  serve:
    <<: *node
    profiles: [serve]
    command: >-
      eigenslide serve models:/${MODEL:-msi}@champion --host 0.0.0.0 --port 8080
      --store s3://lab/store --jobs s3://lab/jobs --slide-root study
    environment:
      <<: *client
      EIGENSLIDE_TOKEN: ${EIGENSLIDE_TOKEN:?}
    ports: ["127.0.0.1:8080:8080"]
    depends_on:
      mlflow: {condition: service_healthy}

volumes:
  postgres:
  s3:
  workspace:
