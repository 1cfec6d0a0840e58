# HY3 on two nodes of 8 GPUs, under KubeRay. Push the image of jobs/Dockerfile, and set its name.
# Also set the claim, which must be ReadWriteMany, and the name of your cluster's RDMA resource.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ray-smooth-hy3
spec:
  entrypoint: >-
    python -m ray_smooth +experiment=hy3 cluster.device=cuda
    model=/mnt/shared/hy3 output_dir=/mnt/shared/out data.path=/mnt/shared/chats.jsonl
  backoffLimit: 2 # a new cluster goes on from the work that is saved
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head runs only the driver
        num-gpus: "0" # or it may claim those of its node
      template:
        spec:
          containers:
            - name: ray-head
              image: &image ray-smooth:latest
              env: &env
                - name: HF_TOKEN # for a gated model on the hub
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /mnt/shared}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: ray-smooth-shared}
            - name: shm
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                env: *env
                securityContext:
                  capabilities: {add: [IPC_LOCK]} # RDMA pins memory
                resources:
                  limits:
                    cpu: "64"
                    memory: 1Ti # vLLM reads all 590 GB of weights ahead only if they fit
                    nvidia.com/gpu: "8"
                    rdma/ib: "1" # over TCP, the traffic between the two nodes takes hours
                volumeMounts: *mounts
            volumes: *volumes
