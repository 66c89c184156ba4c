from mixpass.cli import main

raise SystemExit(main())
