from megarl.api.child import main

if __name__ == "__main__":
    main()
