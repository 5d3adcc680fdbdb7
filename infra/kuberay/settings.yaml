# What every pod reads. Secrets are made with kubectl; see docs/deployment.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: eigenslide
data:
  MLFLOW_TRACKING_URI: http://mlflow:5000
  AWS_REGION: us-east-1
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: eigenslide-study
data:
  study.yaml: |
    embed:
      source: s3://lab/slides
      features: resnet50
      encoder: resnet50-trunc
      # More actors than fit make the autoscaler add workers.
      actors: 8
    tune:
      labels: s3://lab/clinical.csv
      target: msi
      split_column: split
      model: msi
