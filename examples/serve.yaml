# A Ray Serve config. In a KubeRay RayService, it is the text of spec.serveConfigV2. docs/scaling.md explains it.
proxy_location: HeadOnly
applications:
  - name: deltaloom
    import_path: deltaloom.fleet.deployment:build
    route_prefix: /
    args:
      model: demo
      replicas: 2
      engine:
        threads: 1
        memory: 1G
        context: 4096
