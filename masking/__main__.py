from masking.cli import main

raise SystemExit(main())
