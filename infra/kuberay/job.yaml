# One study, on the cluster of cluster.yaml. Deleted and applied again, it resumes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: eigenslide-study
spec:
  entrypoint: eigenslide run study/study.yaml --store s3://lab/store
  clusterSelector:
    ray.io/cluster: eigenslide
