# Two replicas of the HTTP app, which follow the alias and share their jobs through S3.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: eigenslide-serve
spec:
  serveConfigV2: |
    logging_config: {enable_access_log: false}
    applications:
      - name: msi
        import_path: eigenslide.serving.ray_serve:application
        route_prefix: /
        args:
          model: models:/msi@champion
          store: s3://lab/store
          jobs: s3://lab/jobs
          slide_root: [s3://lab/slides]
        deployments:
          - name: eigenslide
            num_replicas: 2
            ray_actor_options: {num_cpus: 4}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: &user {runAsNonRoot: true, runAsUser: 1000}
          containers:
            - name: head
              image: eigenslide:0.1.0-cpu
              envFrom: &environment
                - configMapRef: {name: eigenslide}
                - secretRef: {name: eigenslide}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            containers:
              - name: worker
                image: eigenslide:0.1.0-cpu
                envFrom: *environment
                resources:
                  requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi}
                  limits: {cpu: "4", memory: 16Gi}
