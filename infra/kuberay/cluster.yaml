# A head that does no encoding, and from one to eight GPU workers.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: eigenslide
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {idleTimeoutSeconds: 300}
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
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: study, mountPath: /home/eigenslide/study, readOnly: true}
        volumes:
          - name: study
            configMap: {name: eigenslide-study}
  workerGroupSpecs:
    - groupName: gpu
      # A job sizes its actors by the workers that are up when it starts, so one always is.
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: *user
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: eigenslide:0.1.0-cuda
              envFrom: *environment
              resources:
                requests: {cpu: "15", memory: 56Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "15", memory: 56Gi, nvidia.com/gpu: "1"}
